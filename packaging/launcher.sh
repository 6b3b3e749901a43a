#!/bin/sh
# pupilmark as one file: this script, then the program as a .tar.gz, which the first start extracts into the cache.
# Variables carry a prefix, so that none replaces one of the caller's environment.
pupilmark_digest=@DIGEST@

is_extracted() {
  [ -x "$1/pupilmark" ] && [ -s "$1/files.txt" ] || return 1
  while read -r pupilmark_file; do
    [ -e "$1/$pupilmark_file" ] || return 1
  done <"$1/files.txt"
}

# Only a directory that this user owns may supply the program.
is_private() {
  [ -d "$1" ] && [ -O "$1" ] && [ ! -L "$1" ]
}

# Extracts under a unique name and then links it, so no start sees a partial copy. Status 2: $1 is not usable.
extract_into() (
  PATH="$(command -p getconf PATH):$PATH"
  umask 077
  mkdir -p "$1" 2>/dev/null && is_private "$1" || exit 2
  staging=$(mktemp -d "$1/$pupilmark_digest.XXXXXX" 2>/dev/null) || exit 2
  trap 'rm -rf "$staging"' EXIT
  trap 'exit 130' HUP INT TERM
  if ! tail -c +@ARCHIVE_OFFSET@ "$0" | tar -xzof - -C "$staging" 2>/dev/null; then
    echo "Error: $0: cannot be extracted into $1; free some space, set PUPILMARK_CACHE, or copy the file again" >&2
    exit 1
  fi
  is_extracted "$staging" || exit 2 # a noexec mount
  sync # in case of power failure, the files must reach the disk before the link
  is_extracted "$1/$pupilmark_digest" && exit 0 # a concurrent start finished first
  trap - EXIT
  ln -sfn "${staging##*/}" "$1/$pupilmark_digest"
)

# Replaces this process with the program under the directory $1, or returns if that directory is not usable.
run_from() {
  pupilmark_root=$1
  shift
  if ! { is_private "$pupilmark_root" && is_extracted "$pupilmark_root/$pupilmark_digest"; }; then
    extract_into "$pupilmark_root"
    case $? in 0) ;; 2) return ;; *) exit 1 ;; esac
  fi
  exec "$pupilmark_root/$pupilmark_digest/pupilmark" "$@"
}

pupilmark_cache=${XDG_CACHE_HOME:-${HOME:+$HOME/.cache}}
pupilmark_cache=${PUPILMARK_CACHE:-${pupilmark_cache:+$pupilmark_cache/pupilmark}}
[ -z "$pupilmark_cache" ] || run_from "$pupilmark_cache/binary" "$@"
pupilmark_cache="${TMPDIR:-/tmp}/pupilmark-binary-$(command -p id -u)"
echo "the cache is not writable and executable; using $pupilmark_cache (PUPILMARK_CACHE selects another)" >&2
run_from "$pupilmark_cache" "$@"
echo "Error: $pupilmark_cache is not writable and executable; set PUPILMARK_CACHE to a directory that is" >&2
exit 1

#!/usr/bin/env bash
# Unpacks Debian's arm64 Python 3.11 into $1/root and what `pupilmark run` imports into $1/site. It installs nothing on this machine.
set -euo pipefail
arm=$(realpath -m "$1")
pip=$2
rm -rf "$arm"
mkdir -p "$arm"/apt/{lists/partial,archives/partial} "$arm/root/proc"
touch "$arm/apt/status"

arm_apt() {
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" \
    -o Dir::Cache="$arm/apt" -o Dir::State::Lists="$arm/apt/lists" -o Dir::State::Status="$arm/apt/status" "$@"
}
arm_apt update
arm_apt install --yes --download-only --no-install-recommends python3.11 libstdc++6 >/dev/null
find "$arm/apt/archives" -name '*.deb' -exec dpkg-deb --extract {} "$arm/root" \;

# 1.23.2 is the last release for Python 3.10, and so the one that JetPack 6 gets.
"$pip" install --quiet --target "$arm/site" --python-version 3.11 --only-binary :all: --no-deps --no-compile \
  --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
  onnxruntime==1.23.2 numpy==1.26.4 opencv-python-headless==4.11.0.86 av click msgspec pillow pillow-heif tqdm

# ONNX Runtime crashes on import if it finds the host's x86 cpuinfo.
for ((core = 0; core < $(nproc --all); core++)); do
  printf '%s\t: %s\n' processor $core 'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x0 'CPU part' 0xd0b 'CPU revision' 1
  echo
done >"$arm/root/proc/cpuinfo"

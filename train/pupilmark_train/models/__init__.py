"""Network definitions. Loading weights imports no other subpackage."""

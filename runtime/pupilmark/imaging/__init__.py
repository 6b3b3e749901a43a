"""Image file I/O, pixel format conversion and downscaling."""

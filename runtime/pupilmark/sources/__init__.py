"""Frame sources: images, video files and live cameras. The entry point is `factory.create_sources`."""

"""Reading and writing video, and following cameras and streams."""

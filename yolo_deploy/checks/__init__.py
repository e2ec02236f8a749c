"""Checking an artifact against its source, and a dialect against the user's own detections."""

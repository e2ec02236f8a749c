"""Images and detections: what goes into a detector and what comes out."""

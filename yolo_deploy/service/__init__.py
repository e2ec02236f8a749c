"""`yolo-deploy serve`: one model behind HTTP. `server.py` runs the application in `app.py`."""

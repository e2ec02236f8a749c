"""Opening a checkpoint as a PyTorch network. Start reading at `checkpoint.py`."""

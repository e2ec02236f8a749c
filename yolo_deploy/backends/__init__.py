"""The table of runtimes, a file for each, and the CUDA plumbing."""

"""The Runner, and one small backend for each runtime."""

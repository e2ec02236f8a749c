"""The Runner, and how a model is opened in one."""

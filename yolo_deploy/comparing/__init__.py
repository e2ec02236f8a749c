"""`compare`: whether a new model is safe to ship in place of an old one, and the report of that."""

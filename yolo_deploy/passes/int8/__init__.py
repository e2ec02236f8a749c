"""INT8 as Q/DQ pairs, fitted layer by layer to a user's images."""

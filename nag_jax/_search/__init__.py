"""The state machine that the quasi-Newton methods share."""

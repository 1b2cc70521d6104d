"""Speech over HTTP, for many clients at once."""

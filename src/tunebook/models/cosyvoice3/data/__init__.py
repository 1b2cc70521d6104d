"""From a corpus to a prepared set, and from that to training samples."""

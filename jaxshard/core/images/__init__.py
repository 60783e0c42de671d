"""Images: opening files of any depth, checking pixels and resizing."""

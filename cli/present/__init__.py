"""What refold has to say, as text that any interface can show. Nothing here prints."""

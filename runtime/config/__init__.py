"""The formats of the settings files: parsing, checking and editing them."""

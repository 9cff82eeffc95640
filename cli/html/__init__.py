"""A session or an eval as one HTML file, to read and to share."""

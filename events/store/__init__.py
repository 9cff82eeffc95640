"""Store blobs, manifests and other files in refold's home folder."""

"""Web search and page fetching for the model. Start reading at feature.py."""

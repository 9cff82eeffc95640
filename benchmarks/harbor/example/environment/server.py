from http.server import BaseHTTPRequestHandler, HTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        total = "".join(self.path.split("/")[1:])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(total).encode())


HTTPServer(("127.0.0.1", 18765), Handler).serve_forever()

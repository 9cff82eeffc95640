"""What lets a request in at a provider.

keys         finds each provider's key, and keeps it from commands and the log
credentials  what `refold login` keeps
sign_in      OAuth, for a ChatGPT plan
callback     the address that the browser comes back to
"""

"""Reaching the web on the model's behalf.

addresses  which addresses are private
fetch      one page, never from a private address
main_text  a page's text without its menus, in a process of its own
search     the provider's search, or a SearXNG server's
"""

"""The speed table: every workload against monoserve and another server, with its Markdown and charts."""

"""Runs prefill on one server, the producer, and decode on another, the consumer.

The consumer keeps a link to each producer: a WebSocket on the producer's HTTP port, which carries every message. NIXL
only reads pages. The producer holds a prompt's pages under a lease, and a lease that has ended is never restored. So if
the lease was still valid when the consumer released it, after the read, the pages held that prompt's KV throughout. The
consumer uses no KV until the producer has confirmed that, and the two servers' clocks are never compared.
"""

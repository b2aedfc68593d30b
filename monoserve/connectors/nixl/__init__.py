"""Prefill on one server, the producer, and decode on another, the consumer.

The consumer keeps a link to each producer: a WebSocket on the producer's HTTP port, for all that is said. NIXL only
reads. The producer holds a prompt's pages under a lease, and a lease that has ended never comes back. So if the lease
still held when the consumer released it, after the read, then the pages were the prompt's throughout. Nothing is used
before the producer has said so, and no two clocks are compared.
"""

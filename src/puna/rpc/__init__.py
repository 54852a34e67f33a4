"""Streaming remote calls, which is how a model in another process is used.

A `Client` numbers its calls, cancels them, and fails them when the worker dies. A `Worker` runs them and batches their
results. Neither knows what a request holds, or how messages travel. That is up to a transport: `byte_stream` for a pipe
or a socket, `ray_actor` for a cluster, and `in_process`.
"""

"""The serving modes: the HTTP server, terminal chat and batch.

An HTTP request passes through `access_middleware` to a route of `app`. There `endpoints` reads its
body, a class in `protocols` validates it and makes a `Job` for the engine, and the same class turns
the job's tokens into a response or a stream of events.
"""

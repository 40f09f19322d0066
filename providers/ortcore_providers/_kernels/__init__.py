"""Makes a backend out of a table of kernels.

At load, `claims` chooses nodes, `placement` sets shape arithmetic aside for the host, and
`schedule` lays out the rest. At each new input shape, `plan` applies the `rules` and gives the
`steps` that `program` then replays.
"""

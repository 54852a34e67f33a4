"""The programs that make, change and measure models. Each is a module, or a package with its entry point in `api`.

`inference`, `logprobs` and `text_chunks` hold what several of them share.
"""

"""CPU time of every interface, beside the same call unguarded: python -m benchmarks.overhead"""

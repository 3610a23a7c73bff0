"""hotslot beside other CPU engines: python -m benchmarks.peers"""

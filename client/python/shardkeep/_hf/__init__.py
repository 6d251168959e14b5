"""The parts of `shardkeep.transformers`.

Trainer still writes and reads the small files of a checkpoint itself, in a temporary folder, and
they are attached. Only the weights and the optimizer's state bypass that folder.
"""

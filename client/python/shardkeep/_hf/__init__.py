"""The parts of `shardkeep.transformers`.

Trainer still writes and reads the small files of a checkpoint itself, in a temporary folder, and
they are attached. The optimizer's state bypasses that folder. So do the weights, unless only the
trainer knows how to write or read them.
"""

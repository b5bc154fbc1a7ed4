from joulebook.core.samples import BlockBuilder


def pack_samples(node, boot_id, samples):
    builder = BlockBuilder(node, boot_id)
    for sample in samples:
        builder.add(sample)
    return builder.finish()

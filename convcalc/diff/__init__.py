"""Whether two networks are the same, and what changed if they are not.

`comparison` rewrites each network as a `graph` of ops, by the rules in `pointwise`, `combining` and
`spatial`. Two spellings of one function give the same ops: `pad 1 conv 8 f=3` and `conv 8 f=3 p=1`
are both one padded convolution. A reshape or permute gives no op, and only changes the `strides`
with which the next op reads. Each op is hashed with its inputs, so networks whose outputs hash
alike are the same. Start at `compare`. As everywhere, a cell is one element of a tensor.
"""

"""Starting the ranks, what they exchange, and ending them together.

An automatic step has one exchange between the hosts, before its last backward pass. It carries the batches' weights and
the stop, signal and validate flags. These cases need more:

- A hook after backward whose code names `should_stop`, `sync_dist` or a signal: one after the hooks, so that the flag
  takes effect in that step. A flag that is set out of sight of that check takes effect a step later, on all ranks.
- Accumulation with float16, with gradients that cross ranks, or in a run's first window: one for each batch, since the
  ranks must agree on the loss's scale, and that none skips the pass.
- Tensor parallelism: one for each batch, since a replica's ranks must have the same batch.
- A plateau scheduler that steps by a training metric: one, since all ranks need the same value.
"""

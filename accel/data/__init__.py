"""From a loader to the batches of one rank, on its device."""

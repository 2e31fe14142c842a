"""Remedies for ranks that are out of step, in torch's words."""

from syncbn_core.errors import Advice

ADVICE = Advice(
    keep_order="Every rank of a group must call the same layers in the same order; wrap rank-specific calls in "
    "unsynced().",
    other_layers="A rank with no samples for a branch can run it inside absent(). Layers that are dropped at random, "
    "as by layerdrop, need the same draws on every rank, or none. Pipeline stages each need their own process_group=.",
    other_steps="If the ranks have different numbers of batches, loop over until_all_done(batches), which also takes "
    "the place of DDP's or Horovod's join().",
    missed_set_up="If only some ranks have this layer, as in pipeline stages, give it their process_group=.",
    restore_in_place="To restore a model on one rank only, use load_state_dict() rather than a copy.",
    same_gradients="Give the input the same requires_grad, under the same no_grad(), on every rank; make an empty "
    "batch by slicing a real one.",
    name_layers="Give each layer a name=, or convert all models in one call, which names them.",
    one_layer="If this is one layer that the ranks reach through different modules, call convert() on the whole "
    "model, which fixes its name.",
)

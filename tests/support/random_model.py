"""Small checkpoints with random weights and no tokenizer, for tests that compare Outrider with itself."""

from outrider import load_circuit
from outrider.doctor.configs import CONFIGS, KERNEL_FAMILIES
from outrider.doctor.random_checkpoint import write_random_model

__all__ = ["CONFIGS", "KERNEL_FAMILIES", "ONE_WALK", "rows_run_again", "write_random_model"]

# The cache's random walks are slow, so these take one, with their own head or the default drafter.
ONE_WALK = ("gemma3", "gemma4", "gpt_oss", "lfm3", "muse_glimmer", "nemotron_h", "granite", "qwen4", "inkling")


def rows_run_again(model):
    """With no snapshot to keep a hit's last hidden state, its row is computed again for the model's own MTP head."""
    circuit = load_circuit(model)
    return int(bool(circuit.draft) and all(state.is_paged for state in circuit.forward.states))

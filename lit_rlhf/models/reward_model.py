"""A transformer that gives a text one score, as transformers' classes for sequence classification do."""

from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from lit_rlhf.errors import UsageError
from lit_rlhf.host import ModelSource
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.loading import backbone_of, load_model, load_tokenizer, pad_token_id
from lit_rlhf.models.lora import Lora
from lit_rlhf.models.network import Network
from lit_rlhf.models.packing import Packing, hidden_states
from lit_rlhf.parallel.dims import ONE_PROCESS, ParallelDims


class RewardModel(Network):
    """Its head starts at 0, unless the source is a reward model already. Under LoRA the head is trained whole."""

    def __init__(self, source: ModelSource, dims: ParallelDims = ONE_PROCESS, lora: Lora | None = None) -> None:
        super().__init__(source)
        self.lm = load_model(AutoModelForSequenceClassification, source, dims, adds_score_head=True)
        if not isinstance(getattr(self.lm, "score", None), nn.Linear):
            raise UsageError(f"{type(self.lm).__name__} has no linear head `score`, which a reward model needs.")
        self.lm.config.get_text_config().pad_token_id = pad_token_id(load_tokenizer(source))
        with self._inspecting(lora):
            self.packing = Packing.probe(backbone_of(self.lm))
        self.lm.score.requires_grad_()

    @property
    def transformer(self) -> PreTrainedModel:
        return self.lm

    def forward(self, sequences: Sequences) -> Tensor:
        """The score of the text before each response token. [B, T]"""
        layout, head = self._lay_out(sequences), self.lm.score
        if (blank := self._hand_on(layout, sequences)) is not None:
            return blank
        with self._computing(sequences):
            states = hidden_states(backbone_of(self.lm), layout)
        scores = linear(states.float(), head.weight.float(), None if head.bias is None else head.bias.float())
        return self._by_response(scores[:, 0], layout, sequences)

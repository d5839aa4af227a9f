"""What a rank holds only during a pass through one network, in bytes. `check` and a run share this arithmetic.

Activations, gathered weights and gradients peak at different moments, so each moment is added up by itself.
"""

from dataclasses import dataclass

from lit_rlhf.models.sizes import ModelSize
from lit_rlhf.parallel.dims import ParallelDims

FP32 = 4
_LOGIT_COPIES = 3  # the log-probs, in place of the logits, and two temporaries
_SCORE_BYTES = 8  # for each head and pair of tokens, eager attention saves the scores and their softmax


@dataclass(frozen=True)
class PassMemory:
    """Tokens are those on this rank."""

    model: ModelSize
    dims: ParallelDims
    gradient_checkpointing: bool
    trains_all: bool  # or else only adapters
    gradients: float  # this rank's shards of them
    stage: int = 0  # of the pipeline, whose part `model` is

    def updating(self, tokens: float, chunk_tokens: float, accumulates: bool = True) -> float:
        """The peak of a forward and backward pass. Unless it `accumulates`, there is no gradient before it."""
        model, dims, itemsize, learns = self.model, self.dims, self._itemsize, self.trains_all
        if not dims.is_sharded:
            cast = model.outer + model.block if self.gradient_checkpointing else model.parameters
            copies = itemsize * cast * (itemsize < FP32) + learns * 2 * FP32 * model.width * model.vocabulary
            return self.gradients + copies + self.activations(tokens, chunk_tokens)

        block, gradients = model.block_on(dims), self.gradients_on_device
        earlier = gradients * accumulates
        # The embedding, the head and its gradient stay whole throughout, and the next block is fetched ahead.
        whole = itemsize * (model.outer + learns * model.head + block)
        whole += learns * 2 * FP32 * model.borrowed + (waiting := self._in_flight(tokens, accumulates))
        at_the_head = whole + learns * model.head * (FP32 - itemsize)  # where its gradient adds up in fp32
        # A block has its weights and gradient, and the gradient of the one before is being reduced in fp32.
        at_a_block = whole + block * (itemsize + learns * (itemsize + FP32))
        if model.experts:  # two thirds of their gradient, gate and up, come only once the temporaries are gone
            at_a_block -= min(learns * itemsize * block * 2 / 3, self._mlp_temporaries(tokens))
        # Tied weights get a gradient from each use, and a third tensor for the sum.
        at_the_embedding = itemsize * model.outer * (4 if model.is_tied else 2) + FP32 * block
        return max(
            earlier + at_the_head + self._at_the_head(tokens, chunk_tokens),
            earlier + at_a_block + self._at_a_layer(tokens, model.layers),  # the last layer, which goes first
            gradients + at_a_block + self._at_a_layer(tokens, 1),
            gradients + at_the_embedding * learns + waiting,
            gradients + model.outer * (itemsize + (FP32 if learns else itemsize)),  # the rest is reduced, or gathered
        )

    def evaluating(self, tokens: float, chunk_tokens: float) -> float:
        """The peak of a pass without gradients."""
        model, itemsize = self.model, self._itemsize
        weights = itemsize * (model.outer + 2 * model.block_on(self.dims)) * self.dims.is_sharded
        at_the_head = self._stream_itemsize * tokens * model.width + self.logits(min(chunk_tokens, tokens))
        return weights + max(itemsize * tokens * model.live_in_a_layer / self._mlp_parts, at_the_head)

    def activations(self, tokens: float, chunk_tokens: float, accumulates: bool = True) -> float:
        """At their own peak in an update, logits included."""
        own = max(self._at_the_head(tokens, chunk_tokens), self._at_a_layer(tokens, self.model.layers))
        return own + self._in_flight(tokens, accumulates)

    def logits(self, chunk_tokens: float) -> float:
        return _LOGIT_COPIES * FP32 * chunk_tokens * self.model.vocabulary * bool(self.model.head)

    @property
    def gradients_on_device(self) -> float:
        """Under hybrid sharding they add up there, offloaded or not, until they cross between the copies."""
        return 0 if self.dims.cpu_offload and not self.dims.shard_size else self.gradients

    def _in_flight(self, tokens: float, accumulates: bool) -> float:
        """A stage runs a forward pass for each later one before its first backward pass. And states are on the way."""
        others = (self.dims.pipeline_size - 1 - self.stage) * accumulates
        on_the_way = 2 * self._itemsize * tokens * self.model.width * (self.dims.pipeline_size > 1)
        return others * self._kept(tokens, self.model.layers) + on_the_way

    def _at_the_head(self, tokens: float, chunk_tokens: float) -> float:
        """The final norm keeps its input and gives its output, which then gets a gradient."""
        states = 3 * self._stream_itemsize * tokens * self.model.width
        return self._kept(tokens, self.model.layers) + states + self.logits(min(chunk_tokens, tokens))

    def _at_a_layer(self, tokens: float, layers: int) -> float:
        """In the backward pass of the highest of these layers."""
        recomputed = self._saved_by_a_layer(tokens) * self.gradient_checkpointing
        return self._kept(tokens, layers) + recomputed + self._mlp_temporaries(tokens)

    def _mlp_temporaries(self, tokens: float) -> float:
        """Its backward pass works on four more tensors than it saved."""
        return self._itemsize * tokens * (4 * self.model.mlp_width + 2 * self.model.routed_width) / self._mlp_parts

    def _kept(self, tokens: float, layers: int) -> float:
        """From the forward pass of so many layers. A checkpoint keeps only its input."""
        inputs = self._stream_itemsize * tokens * self.model.width
        return layers * (inputs if self.gradient_checkpointing else self._saved_by_a_layer(tokens))

    def _saved_by_a_layer(self, tokens: float) -> float:
        model, itemsize = self.model, self._itemsize
        are_short = model.has_plain_norms and self.dims.device.type == "cpu" and not self.dims.is_sharded
        # A norm keeps what goes in and, unless it is a short one, what comes out.
        norms = (1 if are_short else 2) * self._stream_itemsize * model.normed_width
        casts = 5 * itemsize * model.width * (itemsize < self._stream_itemsize)  # one for each matrix after a norm
        attention = itemsize * (2 * model.query_width + model.cache_width)
        scores = _SCORE_BYTES * model.eager_heads * tokens  # a packed row is attended to whole
        # The MLP's activation and product are computed again from two. Experts also keep what goes in and comes out.
        mlp = 2 * itemsize * (model.mlp_width + model.routed_width) / self._mlp_parts
        return tokens * (norms + casts + (attention + scores) / self.dims.tensor_size + mlp)

    @property
    def _mlp_parts(self) -> int:
        """Tensor parallel divides a mixture's work only beside expert parallel, whose load is taken to be even."""
        return 1 if self.model.experts and self.dims.expert_size == 1 else self.dims.tensor_size

    @property
    def _itemsize(self) -> int:
        return self.dims.dtype.itemsize

    @property
    def _stream_itemsize(self) -> int:
        """Under autocast, the states between layers stay in fp32."""
        return self._itemsize if self.dims.is_sharded else FP32

"""A mixture of experts."""

from dataclasses import dataclass

from torch import Tensor

from llm.layers.mlp import Mlp
from llm.ops.linear import linear
from llm.ops.moe import ExpertsSpec, RouterSpec, experts, route
from llm.ops.norm import Norm, rms_norm
from llm.ops.table import ForwardContext
from llm.weights.specs import Matrix


@dataclass(frozen=True, kw_only=True)
class Moe:
    router: Matrix
    routing: RouterSpec
    experts: ExpertsSpec
    shared: Mlp | None = None  # Every token goes through it.
    # Where the router and the experts each normalize the input in their own way.
    router_norm: Norm | None = None
    experts_norm: Norm | None = None
    # Where the experts work in a narrower space.
    to_latent: Matrix | None = None
    from_latent: Matrix | None = None

    def forward(
        self, context: ForwardContext, x: Tensor, onto: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        routed = rms_norm(context, x, self.router_norm) if self.router_norm else x
        routing = route(context, linear(context, routed, self.router), self.routing)
        inputs = rms_norm(context, x, self.experts_norm) if self.experts_norm else x
        if self.to_latent and self.from_latent:
            latent = experts(
                context, linear(context, inputs, self.to_latent), routing, self.experts
            )
            result = linear(context, latent, self.from_latent, onto, scale)
        else:
            result = experts(context, inputs, routing, self.experts, onto, scale)
        return self.shared.forward(context, x, result, scale) if self.shared else result

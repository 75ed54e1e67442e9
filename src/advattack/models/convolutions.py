"""Rewrites the convolutions of an ONNX graph into forms that are faster on a CPU.

Each form computes the same function in float32. Only the rounding differs, by about 1e-5 of an output's range,
which is why a classifier's graph is not rewritten, and a validator's is only trimmed.
"""

from itertools import product

import numpy as np
import onnxscript.optimizer
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from onnxscript import ir

# Lavin and Gray's F(4, 3), from "Fast Algorithms for Convolutional Neural Networks": four outputs of a
# three-tap filter take six products, of polynomials evaluated at these points and at infinity.
POINTS = (0, 1, -1, 2, -2)
TILE = 4
# A tile's six inputs, from the four that nearest upsampling repeats.
UPSAMPLING_MATRIX = np.eye(4)[[0, 1, 1, 2, 2, 3]]
# Three taps after that upsampling, as four transposed ones.
TRANSPOSED_TAPS_MATRIX = np.eye(4, 3) + np.eye(4, 3, -1)
MIN_WINOGRAD_CHANNELS = 64  # channels from which products, not moving data, take most of the time
MIN_TILES = 32  # in a batch, to repay reading four times the weights
TILES_PER_GROUP = 80  # processed together through all steps, so that they stay in the CPU cache
# Along one axis: some 2x2 windows, and which of a window's two positions are inside the map.
EDGES_AND_MIDDLE = (np.s_[:1, 1:], np.s_[1:-1, :], np.s_[-1:, :1])
DEFAULT_ATTRIBUTES: dict[str, ArrayLike] = {
    "group": 1,
    "dilations": [1, 1],
    "output_padding": [0, 0],
    "auto_pad": "NOTSET",
}


def rewrite_convolutions(model: ir.Model) -> None:
    """Replace, in place, each convolution of `model` that has a faster form."""
    onnxscript.optimizer.optimize(model, input_size_limit=2**24, output_size_limit=2**24)  # computed kernels
    for node in list(model.graph):
        if (layer := _Layer.from_node(node)) and (output := layer.build_replacement()):
            for constant in layer.constants:
                model.graph.register_initializer(constant)
            ir.convenience.replace_nodes_and_values(
                model.graph, node, [node], layer.nodes, node.outputs, [output]
            )
    onnxscript.optimizer.remove_unused_nodes(model)


def trim_before_pools(model: ir.Model) -> None:
    """Reduce, in place, the padding of convolutions whose last row or column a 2x2 max pool never reads."""
    for pool in model.graph:
        halving: dict[str, ArrayLike] = {
            "kernel_shape": [2, 2],
            "strides": [2, 2],
            "pads": [0] * 4,
            "ceil_mode": 0,
        }
        if pool.op_type != "MaxPool" or not _has_attributes(pool, halving):
            continue
        maps = [pool.inputs[0]]
        while maps[-1] and (node := maps[-1].producer()) and node.op_type == "Relu":
            maps.append(node.inputs[0])
        only_pooled = [x for x in maps if x and len(x.uses()) == 1 and not x.is_graph_output()]
        if (
            only_pooled != maps
            or not (node := only_pooled[-1].producer())
            or not (layer := _Layer.from_node(node))
        ):
            continue
        if not layer.transposed:
            node.attributes.add(ir.AttrInt64s("pads", [1, 1, 1 - layer.height % 2, 1 - layer.width % 2]))
            for x in only_pooled:
                x.shape = None


def _has_attributes(node: ir.Node, expected: dict[str, ArrayLike]) -> bool:
    """Return whether `node` has the `expected` attributes, and `DEFAULT_ATTRIBUTES` otherwise."""
    actual = (
        DEFAULT_ATTRIBUTES
        | {"strides": [1, 1]}
        | {name: entry.value for name, entry in node.attributes.items()}
    )
    return all(
        np.array_equal(actual.get(name, ()), value) for name, value in (DEFAULT_ATTRIBUTES | expected).items()
    )


class _Layer:
    """A 3x3 convolution that keeps the size or a 4x4 transposed one that doubles it, and its replacement."""

    def __init__(self, node: ir.Node, kernel: np.ndarray, bias: np.ndarray | None = None) -> None:
        self.name, self.transposed = node.outputs[0].name, node.op_type == "ConvTranspose"
        self.x = node.inputs[0]
        assert self.x is not None and self.x.shape is not None
        self.batch, self.in_channels, self.height, self.width = self.x.shape.numpy()
        # As a correlation, (in_channels, out_channels, rows, columns).
        self.kernel = kernel[:, :, ::-1, ::-1] if self.transposed else kernel.swapaxes(0, 1)
        self.out_channels, self.scale = self.kernel.shape[1], 1 + self.transposed
        self.bias = np.zeros(self.out_channels) if bias is None else bias
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []

    @classmethod
    def from_node(cls, node: ir.Node) -> "_Layer | None":
        """Return the layer for a supported convolution with static shapes and constant weights, else None."""
        stride = {"Conv": 1, "ConvTranspose": 2}.get(node.op_type)
        if not (stride and (x := node.inputs[0]) and x.shape and x.shape.is_static()):
            return None
        tensors = [value.const_value for value in node.inputs[1:] if value]
        if None in tensors:  # a kernel that depends on the latent
            return None
        kernel, *bias = (tensor.numpy() for tensor in tensors if tensor)
        is_supported = _has_attributes(node, {"strides": [stride] * 2, "pads": [1] * 4})
        is_supported = is_supported and kernel.shape[2:] == (2 + stride,) * 2 and kernel.dtype == np.float32
        return cls(node, kernel, *bias) if is_supported else None

    def build_replacement(self) -> ir.Value | None:
        """Build a faster equivalent in `nodes` and `constants`, and return its output. None if there is none."""
        tiles = self.batch * self.height * self.width * self.scale**2 / TILE**2
        wide = min(self.in_channels, self.out_channels) >= MIN_WINOGRAD_CHANNELS and tiles >= MIN_TILES
        if not self.transposed:
            if self.out_channels <= 4 and self.in_channels >= 16:
                return self._build_transposed()
            return self._build_winograd(self.kernel, np.eye(TILE + 2)) if wide else None
        if wide:
            taps = _transform_both_axes(np.linalg.pinv(TRANSPOSED_TAPS_MATRIX), self.kernel)
            if (
                np.abs(_transform_both_axes(TRANSPOSED_TAPS_MATRIX, taps) - self.kernel).max()
                <= 1e-6 * np.abs(self.kernel).max()
            ):
                return self._build_winograd(taps, UPSAMPLING_MATRIX)
        return (
            self._build_polyphase()
            if self.in_channels < MIN_WINOGRAD_CHANNELS and self.out_channels >= 16
            else None
        )

    def _build_transposed(self) -> ir.Value:
        """The direct kernel pads a few output channels to a whole vector of them; the transposed one doesn't."""
        return self._add_node("ConvTranspose", self.x, self.kernel[:, :, ::-1, ::-1], self.bias, pads=[1] * 4)

    def _build_winograd(self, taps: np.ndarray, upsampling: np.ndarray) -> ir.Value:
        """A quarter of the products. After upsampling, one point's input is always zero, and it is left out."""
        input_transform = np.linalg.inv(_build_evaluation_matrix(TILE + 2)).T @ upsampling
        used = np.abs(input_transform).max(1) > 1e-9
        input_transform, output_transform = input_transform[used], _build_evaluation_matrix(TILE)[used].T
        side = input_transform.shape[1]
        # Both axes in one product: more arithmetic than one axis at a time, and half the passes over memory.
        to_points, to_pixels = (
            self._add_constant(np.kron(matrix, matrix)) for matrix in (input_transform, output_transform)
        )
        weights = _transform_both_axes(_build_evaluation_matrix(3)[used], taps).reshape(
            self.in_channels, self.out_channels, -1
        )
        points, kernels = weights.shape[2], self._add_constant(weights.transpose(2, 0, 1))
        windows = self._compute_window_indices(side, TILE // self.scale, self.height, self.width)
        tiles, rows = windows.reshape(-1, side**2), self._build_pixel_rows()
        group_outputs, orders, row_offset = [], [], 0
        for tile_group in np.array_split(tiles, max(1, len(tiles) // TILES_PER_GROUP)):
            x = self._add_node(
                "MatMul",
                to_points,
                self._add_reshape(self._add_node("Gather", rows, tile_group.T), side**2, -1),
            )
            x = self._add_node("MatMul", self._add_reshape(x, points, -1, self.in_channels), kernels)
            x = self._add_node("MatMul", to_pixels, self._add_reshape(x, points, -1))
            group_outputs.append(
                self._add_reshape(
                    self._add_node("Add", x, np.tile(self.bias, len(tile_group))), -1, self.out_channels
                )
            )
            orders.append(row_offset + np.arange(TILE**2 * len(tile_group)).reshape(TILE, TILE, -1))
            row_offset += orders[-1].size
        order = np.concatenate(orders, 2).reshape(TILE, TILE, *windows.shape[:3])
        x = self._add_node("Concat", *group_outputs, axis=0) if len(group_outputs) > 1 else group_outputs[0]
        return self._assemble_output(x, order.transpose(2, 3, 0, 4, 1), 0)

    def _build_polyphase(self) -> ir.Value:
        """Each 2x2 window of inputs gives 2x2 outputs in one product, with no overlapping sums to add up.

        A window on an edge has half of its inputs and outputs outside the maps, and its product leaves them out.
        """
        weights = self.kernel.reshape(self.in_channels, self.out_channels, 2, 2, 2, 2)[:, :, :, ::-1, :, ::-1]
        weights = weights.transpose(2, 4, 0, 3, 5, 1)
        windows, rows = (
            self._compute_window_indices(2, 1, self.height + 1, self.width + 1),
            self._build_pixel_rows(),
        )
        order, products, row_offset = np.zeros_like(windows), [], 0
        for (down, high), (across, wide) in product(EDGES_AND_MIDDLE, repeat=2):
            inside = np.s_[:, down, across, high, wide]
            if not (edge_windows := windows[inside]).size:
                continue
            taps = edge_windows[0, 0, 0].size
            kernel = weights[high, wide, :, high, wide].reshape(taps * self.in_channels, -1)
            x = self._add_reshape(self._add_node("Gather", rows, edge_windows), -1, len(kernel))
            x = self._add_node("Gemm", x, kernel, np.tile(self.bias, taps))
            products.append(self._add_reshape(x, -1, self.out_channels))
            order[inside] = row_offset + np.arange(edge_windows.size).reshape(edge_windows.shape)
            row_offset += edge_windows.size
        return self._assemble_output(self._add_node("Concat", *products, axis=0), order.swapaxes(2, 3), 1)

    def _compute_window_indices(self, side: int, step: int, height: int, width: int) -> np.ndarray:
        """Return pixel indices, (batch, rows, columns, side, side), from one pixel outside the map. -1 is padding."""
        pixels = np.arange(self.batch * self.height * self.width).reshape(-1, self.height, self.width)
        pixels = np.pad(pixels, ((0, 0), (1, side), (1, side)), constant_values=-1)
        return sliding_window_view(pixels, (side, side), (1, 2))[:, :height:step, :width:step]

    def _build_pixel_rows(self) -> ir.Value:
        """Return the input as (pixels + 1, in_channels). The last row is the zero padding."""
        rows = self._add_reshape(self._add_node("Transpose", self.x, perm=[0, 2, 3, 1]), -1, self.in_channels)
        return self._add_node("Concat", rows, np.zeros((1, self.in_channels)), axis=0)

    def _assemble_output(self, x: ir.Value, order: np.ndarray, margin: int) -> ir.Value:
        """The output map. `order` has each pixel's row of `x`, as (batch, tile row, row, tile column, column)."""
        pixels = order.reshape(self.batch, order.shape[1] * order.shape[2], -1)[:, margin:, margin:]
        pixels = pixels[:, : self.height * self.scale, : self.width * self.scale]
        x = self._add_node("Gather", self._add_reshape(x, -1, self.out_channels), pixels)
        return self._add_node("Transpose", x, perm=[0, 3, 1, 2])

    def _add_reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        return self._add_node("Reshape", x, np.array(shape))

    def _add_node(
        self, kind: str, *inputs: ir.Value | np.ndarray | None, **attributes: int | list[int]
    ) -> ir.Value:
        values = [self._add_constant(value) if isinstance(value, np.ndarray) else value for value in inputs]
        output = ir.Value(name=f"{self.name}.step{len(self.nodes)}")
        self.nodes.append(ir.node(kind, values, attributes, outputs=[output]))
        return output

    def _add_constant(self, array: np.ndarray) -> ir.Value:
        tensor = ir.tensor(np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int64))
        self.constants.append(ir.Value(name=f"{self.name}.constant{len(self.constants)}", const_value=tensor))
        return self.constants[-1]


def _build_evaluation_matrix(coefficients: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at `POINTS` and at infinity."""
    return np.vstack([np.vander(POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _transform_both_axes(matrix: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ia,jb,ckab->ckij", matrix, matrix, kernel, optimize=True))

// The values of fused CUDA kernels for which the CPU has no kernel of the same name.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cfloat>
#include <numeric>

using at::Tensor;
using c10::IValue;
using Stack = std::vector<IValue>;

inline bool has(const std::string& name, const char* part) { return name.find(part) != std::string::npos; }

// Its dropout is left out.
inline Stack attention(const c10::OperatorHandle& op, const Stack& in) {
  auto get = [&](const char* name) {
    auto at = op.schema().argumentIndexWithName(name);
    return at ? in[*at] : IValue();
  };
  Tensor q = get("query").toTensor().to(at::kFloat), k = get("key").toTensor().to(at::kFloat),
         v = get("value").toTensor().to(at::kFloat);
  int64_t groups = q.size(1) / k.size(1);
  k = k.repeat_interleave(groups, 1), v = v.repeat_interleave(groups, 1);
  double scale = get("scale").toOptional<double>().value_or(1 / std::sqrt(q.size(-1)));
  Tensor scores = q.matmul(k.mT()) * scale;
  if (IValue mask = get("attn_bias"); mask.isTensor() && mask.toTensor().defined()) scores = scores + mask.toTensor();
  if (get("is_causal").toBool()) scores.masked_fill_(at::ones_like(scores, at::kBool).triu(1), -INFINITY);
  Tensor weights = at::_safe_softmax(scores, -1);
  if (!has(op.schema().name(), "backward")) return {weights.matmul(v)};
  Tensor gradient = in[0].toTensor().to(at::kFloat), of_weights = gradient.matmul(v.mT());
  Tensor of_scores = weights * (of_weights - (of_weights * weights).sum(-1, true));
  auto grouped = [&](const Tensor& x) { return x.unflatten(1, {-1, groups}).sum(2); };
  Stack out = {of_scores.matmul(k) * scale, grouped(of_scores.mT().matmul(q)) * scale,
               grouped(weights.mT().matmul(gradient))};
  if (op.schema().returns().size() > 3) out.push_back(of_scores);
  return out;
}

inline Stack rms_norm(const Stack& in) {
  bool back = in.size() > 4;
  Tensor x = in[back].toTensor().to(at::kFloat);
  std::vector<int64_t> shape = in[back + 1].toIntVector(), axes(shape.size());
  std::iota(axes.begin(), axes.end(), -int64_t(shape.size()));
  const IValue& given = in[back ? 4 : 2];
  Tensor weight = given.isTensor() && given.toTensor().defined() ? given.toTensor() : at::ones(shape);
  Tensor scale = back ? in[3].toTensor()
                      : (x.square().mean(axes, true) + in[3].toOptional<double>().value_or(FLT_EPSILON)).rsqrt();
  Tensor normal = x * scale;
  if (!back) return {normal * weight, scale};
  Tensor gradient = in[0].toTensor().to(at::kFloat), inner = gradient * weight;
  return {(inner - normal * (inner * normal).mean(axes, true)) * scale, (gradient * normal).sum_to_size(shape)};
}

inline Tensor plus_bias(const IValue& gates, const IValue& bias) {
  return bias.isTensor() && bias.toTensor().defined() ? gates.toTensor() + bias.toTensor() : gates.toTensor();
}

// The last result of each cell is a workspace, which only its backward reads.
inline Stack lstm_cell(const Stack& in) {
  auto gates = (plus_bias(in[0], in[3]) + plus_bias(in[1], in[4])).chunk(4, 1);
  Tensor input = gates[0].sigmoid(), forget = gates[1].sigmoid(), cell = gates[2].tanh(), output = gates[3].sigmoid();
  Tensor state = forget * in[2].toTensor() + input * cell;
  return {output * state.tanh(), state, at::cat({input, forget, cell, output}, 1)};
}

inline Stack lstm_cell_backward(const Stack& in) {
  auto gates = in[4].toTensor().chunk(4, 1);
  Tensor input = gates[0], forget = gates[1], cell = gates[2], output = gates[3], squashed = in[3].toTensor().tanh();
  Tensor zeros = at::zeros_like(squashed), of_hidden = plus_bias(zeros, in[0]);
  Tensor of_state = plus_bias(of_hidden * output * (1 - squashed.square()), in[1]);
  Tensor of_gates = at::cat({of_state * cell * input * (1 - input), of_state * in[2].toTensor() * forget * (1 - forget),
                             of_state * input * (1 - cell.square()), of_hidden * squashed * output * (1 - output)},
                            1);
  return {of_gates, of_state * forget, of_gates.sum(0)};
}

inline Stack gru_cell(const Stack& in) {
  auto ours = plus_bias(in[0], in[3]).chunk(3, 1), theirs = plus_bias(in[1], in[4]).chunk(3, 1);
  Tensor reset = (ours[0] + theirs[0]).sigmoid(), update = (ours[1] + theirs[1]).sigmoid();
  Tensor fresh = (ours[2] + reset * theirs[2]).tanh(), hidden = in[2].toTensor();
  return {fresh + update * (hidden - fresh), at::cat({reset, update, fresh, hidden, theirs[2]}, 1)};
}

inline Stack gru_cell_backward(const Stack& in) {
  auto kept = in[1].toTensor().chunk(5, 1);
  Tensor gradient = in[0].toTensor(), reset = kept[0], update = kept[1], fresh = kept[2];
  Tensor of_fresh = gradient * (1 - update) * (1 - fresh.square());
  Tensor of_reset = of_fresh * kept[4] * reset * (1 - reset),
         of_update = gradient * (kept[3] - fresh) * update * (1 - update);
  Tensor of_ours = at::cat({of_reset, of_update, of_fresh}, 1),
         of_theirs = at::cat({of_reset, of_update, of_fresh * reset}, 1);
  return {of_ours, of_theirs, gradient * update, of_ours.sum(0), of_theirs.sum(0)};
}

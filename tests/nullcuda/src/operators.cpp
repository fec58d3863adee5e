// Wraps each of torch's CUDA kernels. The real kernel runs first, on the null driver, so its checks, allocations and
// launches are torch's own. Then its time is charged, and if its tensors are small the CPU computes their values.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <optional>

#include "values.h"

extern "C" {
void nullcuda_mute(int change);
void nullcuda_charge(double flops, double bytes);
void nullcuda_pause(bool pause);
void nullcuda_host_copy(char* to, size_t size);
size_t nullcuda_values();
}

namespace {

using c10::DispatchKey;

thread_local bool inside = false;

// A product of so many FLOPs gets no values. Those that measure a card's speed would take the CPU many minutes.
constexpr double LARGE_PRODUCT = 1 << 28;

struct Muted {
  bool was_inside = std::exchange(inside, true);
  Muted() { nullcuda_mute(1); }
  ~Muted() { inside = was_inside, nullcuda_mute(-1); }
};

template <class F>
void each_tensor(c10::ArrayRef<IValue> values, F visit) {
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined())
      visit(value.toTensor());
    else if (value.isList())
      each_tensor(value.toListRef(), visit);
  }
}

template <class F>
IValue map_tensors(const IValue& value, F change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& each : value.toListRef()) list.push_back(map_tensors(each, change));
  return list;
}

size_t bytes_of(const Tensor& x) {
  return x.has_storage() ? std::min<size_t>(x.numel() * x.itemsize(), x.storage().nbytes()) : 0;
}

Tensor on_host(const Tensor& x) {
  if (!x.is_cuda()) return x;
  if (!x.numel()) return at::empty(x.sizes(), x.options().device(at::kCPU));
  Tensor host =
      at::from_blob(const_cast<void*>(x.const_data_ptr()), x.sizes(), x.strides(), x.options().device(at::kCPU));
  host._set_conj(x.is_conj()), host._set_neg(x.is_neg());
  return host;
}

double flops_of(const std::string& name, const Stack& in, c10::ArrayRef<IValue> out) {
  if (name == "aten::convolution") {
    const Tensor &weight = in[1].toTensor(), &wide = in[6].toBool() ? in[0].toTensor() : out[0].toTensor();
    return 2. * weight.numel() * wide.numel() / wide.size(1);
  }
  if (name == "aten::convolution_backward")
    return 4. * in[2].toTensor().numel() * in[0].toTensor().numel() / in[0].toTensor().size(1);
  if (!has(name, "_scaled_dot_product_")) return 0;
  bool back = has(name, "backward");
  return (back ? 10. : 4.) * in[back].toTensor().numel() * in[back + 1].toTensor().size(-2);
}

class Wrapper : public c10::OperatorKernel {
 public:
  Wrapper(const c10::OperatorHandle& op, bool shapes_only)
      : real_(op.getComputedKernelForDispatchKey(DispatchKey::CUDA).kernelFunction()),
        name_(op.schema().name()),
        shapes_only_(shapes_only),
        random_(op.hasTag(at::Tag::nondeterministic_seeded)),
        is_attention_(has(name_, "_scaled_dot_product_")),
        is_copy_(name_ == "aten::copy_"),
        gathers_(has(name_, "index") || has(name_, "gather") || has(name_, "embedding")) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (inside && !shapes_only_ && name_ != "aten::nonzero") return real_.callBoxed(op, keys, stack);
    size_t count = op.schema().arguments().size();
    Stack in(stack->end() - count, stack->end());
    std::optional<c10::Device> device;
    size_t largest = 0, read = 0, written = 0;
    each_tensor(in, [&](const Tensor& x) {
      if (!x.is_cuda() || !x.has_storage()) return;
      TORCH_CHECK(!x.numel() || x.storage().data(), "CUDA error: an illegal memory access was encountered (", name_,
                  " on freed memory)");
      device = device.value_or(x.device()), read += bytes_of(x), largest = std::max(largest, bytes_of(x));
    });
    for (const IValue& value : in)
      if (!device && value.isDevice() && value.toDevice().is_cuda()) device = value.toDevice();
    if (!device || (is_copy_ && is_plain(in[0].toTensor(), in[1].toTensor()))) return real_.callBoxed(op, keys, stack);
    if (is_copy_ && !in[0].toTensor().is_cuda()) return download(op, keys, stack, in[0].toTensor(), in[1].toTensor());
    uint64_t seed = random_ ? state(in, *device) : 0;
    {
      Muted muted;
      shapes_only_ ? allocate(op, stack, count, *device) : real_.callBoxed(op, keys, stack);
    }
    size_t results = op.schema().returns().size();
    c10::ArrayRef<IValue> out(stack->data() + stack->size() - results, results);
    each_tensor(out, [&](const Tensor& x) { written += bytes_of(x), largest = std::max(largest, bytes_of(x)); });
    double flops = is_attention_ || shapes_only_ ? flops_of(name_, in, out) : 0;
    nullcuda_charge(flops, gathers_ ? std::min(read, written) + written : read + (results ? written : read / 2));
    if (largest > nullcuda_values() || is_large_product(in)) return;
    nullcuda_pause(true), compute(op, in, stack, *device, seed), nullcuda_pause(false);
  }

 private:
  bool is_large_product(const Stack& in) const {
    return name_ == "aten::mm" && 2. * in[0].toTensor().numel() * in[1].toTensor().size(1) >= LARGE_PRODUCT;
  }

  // One call of the driver does all of it.
  static bool is_plain(const Tensor& to, const Tensor& from) {
    return to.dtype() == from.dtype() && to.sizes() == from.sizes() && to.is_contiguous() && from.is_contiguous() &&
           !from.is_conj() && !from.is_neg();
  }

  void download(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack, const Tensor& to,
                const Tensor& from) {
    {
      Muted muted;
      real_.callBoxed(op, keys, stack);
    }
    c10::impl::ExcludeDispatchKeyGuard unseen(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::python_ks);
    if (bytes_of(from) <= nullcuda_values()) to.copy_(on_host(from));
  }

  // The device's own seed and offset decide a draw, so saving and restoring its state work as on a GPU.
  static uint64_t state(const Stack& in, c10::Device device) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    for (const IValue& value : in)
      if (value.isGenerator() && value.toGenerator().device().is_cuda()) generator = value.toGenerator();
    return c10::get_hash(generator.current_seed(), generator.get_offset());
  }

  // Convolutions need cuDNN, so the meta kernel gives their results' shapes.
  static void allocate(const c10::OperatorHandle& op, Stack* stack, size_t count, c10::Device device) {
    for (auto each = stack->end() - count; each != stack->end(); ++each) {
      *each = map_tensors(*each, [&](const Tensor& x) {
        TORCH_CHECK(x.device() == device, "Expected all tensors to be on the same device, but found ", device, " and ",
                    x.device());
        return at::empty_strided(x.sizes(), x.strides(), x.options().device(at::kMeta));
      });
    }
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::Meta), stack);
    for (auto each = stack->end() - op.schema().returns().size(); each != stack->end(); ++each)
      *each = map_tensors(*each, [&](const Tensor& x) {
        return at::empty_strided(x.sizes(), x.strides(), x.options().device(device)).fill_(1);
      });
  }

  void compute(const c10::OperatorHandle& op, const Stack& in, Stack* stack, c10::Device device, uint64_t seed) {
    c10::impl::ExcludeDispatchKeyGuard unseen(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                              c10::autocast_dispatch_keyset | c10::python_ks);
    Stack host;
    for (const IValue& value : in) {
      if (value.isGenerator())
        host.emplace_back();
      else
        host.push_back(value.isDevice() ? IValue(c10::Device(at::kCPU)) : map_tensors(value, on_host));
    }
    if (name_ == "aten::_softmax" || name_ == "aten::_log_softmax") {  // only CUDA's go from half to float
      if (host[2].toBool()) host[0] = host[0].toTensor().to(at::kFloat), host[2] = false;
    } else if (has(name_, "softmax_backward_data"))
      host[3] = host[0].toTensor().scalar_type();
    else if (name_ == "aten::histc")
      host[0] = host[0].toTensor().to(at::kDouble);  // and only CUDA's counts integers
    if (has(name_, "native_layer_norm") ||
        has(name_, "native_group_norm") ||       // CUDA's statistics are floats, whatever the input,
        (name_ == "aten::mm" && in.size() == 2))  // and most CPUs are very slow to multiply in 16 bits
      for (IValue& value : host)
        value = map_tensors(value, [](const Tensor& x) { return x.element_size() < 4 ? x.to(at::kFloat) : x; });
    static std::mutex drawing;
    std::unique_lock<std::mutex> lock(drawing, std::defer_lock);
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    Tensor before;
    if (random_) lock.lock(), before = generator.get_state(), generator.set_current_seed(seed);
    auto restore = c10::make_scope_exit([&] {
      if (random_) generator.set_state(before);
    });
    if (is_attention_)
      host = attention(op, host);
    else if (has(name_, "_fused_rms_norm"))
      host = rms_norm(host);
    else if (has(name_, "_thnn_fused_lstm_cell"))
      host = has(name_, "backward") ? lstm_cell_backward(host) : lstm_cell(host);
    else if (has(name_, "_thnn_fused_gru_cell"))
      host = has(name_, "backward") ? gru_cell_backward(host) : gru_cell(host);
    else
      op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &host);
    auto out = stack->end() - op.schema().returns().size();
    for (size_t index = 0; index < host.size(); index++) {
      if (!host[index].isTensor() && !host[index].isList()) {
        out[index] = host[index];
        continue;
      }
      std::vector<Tensor> sources, targets;
      each_tensor(host[index], [&](const Tensor& x) { sources.push_back(x); });
      each_tensor(out[index], [&](const Tensor& x) { targets.push_back(x); });
      for (size_t at = 0; at < std::min(sources.size(), targets.size()); at++) {
        if (targets[at].sizes() != sources[at].sizes()) targets[at].resize_(sources[at].sizes());  // as for nonzero
        if (targets[at].numel() && targets[at].const_data_ptr() != sources[at].const_data_ptr())
          on_host(targets[at]).copy_(sources[at]);
      }
    }
  }

  c10::KernelFunction real_;
  std::string name_;
  bool shapes_only_, random_, is_attention_, is_copy_, gathers_;
};

// A large copy within the host takes time and no memory, so that a model may exceed this machine's RAM.
class HostCopy : public c10::OperatorKernel {
 public:
  explicit HostCopy(const c10::OperatorHandle& op)
      : real_(op.getComputedKernelForDispatchKey(DispatchKey::CPU).kernelFunction()) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const Tensor& to = (stack->end() - 3)->toTensor();
    if (bytes_of(to) <= nullcuda_values() || !to.is_non_overlapping_and_dense())
      return real_.callBoxed(op, keys, stack);
    nullcuda_host_copy(static_cast<char*>(to.data_ptr()), bytes_of(to));
    stack->resize(stack->size() - 2);
  }

 private:
  c10::KernelFunction real_;
};

}  // namespace

extern "C" void nullcuda_wrap(const char* name, const char* overload, bool shapes_only) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  std::string full = std::string(name) + (*overload ? "." : "") + overload;
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  c10::WarningUtils::WarningHandlerGuard guard(&silent);
  library->impl(full.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Wrapper>(op, shapes_only)));
  static auto* host = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CPU, __FILE__, __LINE__);
  if (full == "aten::copy_")
    host->impl("copy_", torch::CppFunction::makeFromBoxedFunctor(std::make_unique<HostCopy>(op)));
}

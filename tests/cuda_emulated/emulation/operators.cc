// Every ordinary operator on "cuda" tensors: its CPU kernel, run on the same memory.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "memory.h"

namespace emulation {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::Storage;

void copy_layout(const Tensor& from, const Tensor& to) {
    to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor tensor_on(Storage storage, c10::DispatchKeySet keys, const Tensor& like) {
    if (like._is_zerotensor()) keys = keys.add(DispatchKey::ZeroTensor);
    Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
    copy_layout(like, tensor);
    tensor._set_neg(like.is_neg());
    tensor._set_conj(like.is_conj());
    return tensor;
}

template <class Change> IValue with_each_tensor(const IValue& value, Change change) {
    if (value.isTensor()) return change(value.toTensor());
    if (!value.isList()) return value;
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) list.set(i, with_each_tensor(list.get(i), change));
    return list;
}

// One call's arguments as the CPU sees them, and the way back.
class HostView {
    std::vector<std::pair<Storage, Storage>> storages_;  // on the device, on the host
    std::vector<std::pair<Tensor, Tensor>> tensors_;

    Storage to_host(const Storage& storage) {
        for (const auto& [there, here] : storages_)
            if (there.is_alias_of(storage)) return here;
        // It keeps the device's memory alive, since a collective goes on after its call.
        const auto drop = [](void* kept) { delete static_cast<Storage*>(kept); };
        c10::DataPtr memory(storage.mutable_data(), new Storage(storage), drop, c10::kCPU);
        Storage alias(Storage::use_byte_size_t(), storage.nbytes(), std::move(memory), c10::GetCPUAllocator(), true);
        return storages_.emplace_back(storage, alias).second;
    }

    Storage to_device(const Storage& storage) {
        for (const auto& [there, here] : storages_) {
            if (!here.is_alias_of(storage)) continue;
            if (here.data() != there.data()) {  // the operator resized it
                there.set_data_ptr_noswap(Memory::on_device().clone(here.data(), here.nbytes()));
                there.set_nbytes(here.nbytes());
                here.set_data_ptr_noswap({there.mutable_data(), c10::kCPU});
            }
            return there;
        }
        c10::DataPtr memory = Memory::on_device().clone(storage.data(), storage.nbytes());
        Storage fresh(Storage::use_byte_size_t(), storage.nbytes(), std::move(memory), &Memory::on_device(), true);
        return storages_.emplace_back(fresh, storage).first;
    }

    Tensor to_host(const Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        if (!tensor.is_cuda()) {
            has_host_operand |= tensor.dim() > 0;  // CUDA takes a CPU scalar
            return tensors_.emplace_back(tensor, tensor).second;
        }
        has_two_devices |= device && *device != tensor.device();
        device = tensor.device();
        for (const auto& [there, here] : tensors_)
            if (there.is_same(tensor)) return here;
        c10::InferenceMode ordinary(false);  // a backend's thread may write to it
        Tensor alias = tensor_on(to_host(tensor.storage()), c10::DispatchKeySet(DispatchKey::CPU), tensor);
        return tensors_.emplace_back(tensor, alias).second;
    }

    Tensor to_device(const Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        for (const auto& [there, here] : tensors_)
            if (here.is_same(tensor)) return there;
        std::optional<c10::InferenceMode> as_its_base;
        for (const auto& [there, here] : tensors_)
            if (!as_its_base && here.is_alias_of(tensor)) as_its_base.emplace(there.is_inference());
        return tensor_on(to_device(tensor.storage()), c10::DispatchKeySet(DispatchKey::CUDA), tensor);
    }

public:
    std::optional<c10::Device> device;
    bool has_host_operand = false, has_two_devices = false;

    IValue argument(const IValue& value) {
        if (value.isDevice() && value.toDevice().is_cuda()) {
            device = value.toDevice();
            return c10::Device(c10::kCPU);
        }
        if (value.isStorage()) return to_host(value.toStorage());
        return with_each_tensor(value, [this](const Tensor& tensor) { return to_host(tensor); });
    }

    IValue result(const IValue& value) {
        return with_each_tensor(value, [this](const Tensor& tensor) { return to_device(tensor); });
    }

    // For out=, resize_ and set_.
    void follow_changes_of_layout() {
        for (const auto& [there, here] : tensors_) {
            if (!there.is_cuda()) continue;
            const Storage storage = to_device(here.storage());
            if (!storage.is_alias_of(there.storage())) there.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
            const bool same = there.sizes() == here.sizes() && there.strides() == here.strides();
            if (!same || there.storage_offset() != here.storage_offset()) copy_layout(here, there);
        }
    }
};

bool is_among(const std::string& name, std::initializer_list<const char*> names) {
    return std::find(names.begin(), names.end(), name) != names.end();
}

bool launches_nothing(const c10::FunctionSchema& schema) {
    const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    return (alias && !alias->isWrite()) || is_among(schema.name(), {"aten::resize_", "aten::set_", "aten::is_set_to"});
}

bool makes_host_wait(const std::string& name, c10::ArrayRef<IValue> arguments) {
    if (name == "aten::copy_") {
        const Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
        if (to.is_cuda() == from.is_cuda() || !to.numel()) return false;
        return !arguments[2].toBool() || (from.is_cuda() && !Memory::pinned().holds(to.data_ptr()));
    }
    if (name == "aten::index")
        for (const IValue& index : arguments[1].toListRef())
            if (index.isTensor() && index.toTensor().defined() && index.toTensor().scalar_type() == at::kBool)
                return true;
    return is_among(name, {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select"});
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    const std::string& name = schema.name();
    const size_t first = stack->size() - schema.arguments().size();
    if (makes_host_wait(name, torch::jit::last(*stack, schema.arguments().size()))) wait_for_device();

    HostView view;
    for (size_t i = first; i < stack->size(); i++) (*stack)[i] = view.argument((*stack)[i]);
    const bool may_cross = is_among(name, {"aten::copy_", "aten::index", "aten::_index_put_impl_"});
    TORCH_CHECK(may_cross || !(view.has_host_operand || view.has_two_devices),
                "Expected all tensors to be on the same device, but ", name, " found two");
    c10::OptionalDeviceGuard on_its_device(view.device);
    if (!launches_nothing(schema)) {
        this_thread.context = this_thread.device;  // as any call of the CUDA runtime that needs one
        count(TORCH_LAUNCHES);
        for (int device = 0; device < DEVICES; device++)  // a copy may involve both
            if (device == this_thread.device || view.has_two_devices)
                demand(OPERATOR, device, this_thread.streams[device]);
    }
    {
        at::AutoDispatchBelowADInplaceOrView below_autograd;
        op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
    }
    view.follow_changes_of_layout();
    for (size_t i = first; i < stack->size(); i++) (*stack)[i] = view.result((*stack)[i]);
}

// Like torch's caching allocator when it has a block, these two make no context current.
Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
    TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
    c10::OptionalDeviceGuard on_its_device(device);
    const c10::DispatchKeySet keys(DispatchKey::CUDA);
    return at::detail::empty_generic(size, &Memory::on_device(), keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
    c10::OptionalDeviceGuard on_its_device(device);
    const c10::DispatchKeySet keys(DispatchKey::CUDA);
    return at::detail::empty_strided_generic(size, stride, &Memory::on_device(), keys, c10::dtype_or_default(dtype));
}

Tensor zeros_without_memory(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                            std::optional<at::Device> device, std::optional<bool>) {
    c10::OptionalDeviceGuard on_its_device(device);
    const c10::DispatchKeySet keys({DispatchKey::CUDA, DispatchKey::ZeroTensor});
    Tensor zeros = at::detail::empty_generic({0}, &Memory::on_device(), keys, c10::dtype_or_default(dtype), {});
    zeros.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    zeros.storage().set_nbytes(zeros.nbytes());
    return zeros;
}

torch::CppFunction on_host() { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); }

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(on_host()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
    library.impl("_efficientzerotensor", zeros_without_memory);
    library.impl("copy_", on_host());  // its kernel for all devices looks for one of CUDA's
}

}  // namespace
}  // namespace emulation

// Runs a listing's operators one after another. runtime/executor.py writes the code for it.

#include <ATen/ScalarOps.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace {

using c10::IValue;

enum Tag { NOTHING, REFERENCE, NUMBER, TEXT, LIST };

// A value as the type that an operator's schema asks for, as a call from Python would convert it.
IValue converted(IValue value, const c10::Type& type) {
  const auto kind = type.kind();
  if (kind == c10::TypeKind::DeviceObjType && value.isString()) return c10::Device(value.toStringRef());
  if (!value.isScalar()) return value;
  if (kind == c10::TypeKind::TensorType) return at::native::wrapped_scalar_tensor(value.toScalar());
  if (kind == c10::TypeKind::FloatType) return value.toScalar().toDouble();
  if (kind == c10::TypeKind::IntType) return value.toScalar().toLong();
  if (kind == c10::TypeKind::BoolType) return value.toScalar().toBool();
  return value;
}

struct Operand {
  c10::TypePtr type;
  IValue constant;
  Int place = -1;              // of the value that it refers to
  std::vector<Operand> items;  // of a list in which something refers to a value

  bool is_constant() const { return place < 0 && items.empty(); }

  IValue get(const std::vector<IValue>& values) const {
    if (place >= 0) return converted(values[place], *type);
    if (items.empty()) return constant;
    c10::impl::GenericList list(type->containedType(0));
    list.reserve(items.size());
    for (const Operand& item : items) list.push_back(item.get(values));
    return list;
  }
};

struct Instruction {
  std::optional<c10::OperatorHandle> target;  // none picks an item of a tuple or a list
  std::vector<Operand> operands;
  std::vector<Int> last_uses;  // the values that no later instruction needs
};

class Plan {
 public:
  Plan(at::IntArrayRef code, at::ArrayRef<at::Scalar> numbers, const std::vector<std::string>& texts)
      : inputs(code.at(0)), instructions(code.at(1)) {
    Parser parser = {code, numbers, texts, std::vector<Int>(inputs + instructions.size(), -1)};
    for (Instruction& instruction : instructions) {
      instruction = parser.instruction();
      ++parser.index;
    }
    outputs = parser.operand(c10::ListType::ofTensors());
    for (size_t place = inputs; place < parser.last_reader.size(); ++place)
      if (const Int reader = parser.last_reader[place]; reader >= 0 && reader < parser.index)
        instructions[reader].last_uses.push_back(place);
  }

  std::vector<Tensor> run(at::ArrayRef<at::Scalar> sizes, at::TensorList tensors, at::TensorList weights) const {
    TORCH_CHECK(Int(sizes.size() + tensors.size() + weights.size()) == inputs, "the plan takes other inputs");
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    for (const Tensor& weight : weights) __builtin_prefetch(weight.unsafeGetTensorImpl());
    std::vector<IValue> values, stack;
    values.reserve(inputs + instructions.size());
    values.insert(values.end(), sizes.begin(), sizes.end());
    values.insert(values.end(), tensors.begin(), tensors.end());
    values.insert(values.end(), weights.begin(), weights.end());
    for (const Instruction& instruction : instructions) {
      prefetch(&instruction - instructions.data(), values);
      for (const Operand& operand : instruction.operands) stack.push_back(operand.get(values));
      // Released first, so that an operator can tell which operands are its own to overwrite.
      for (const Int place : instruction.last_uses) values[place] = IValue();
      if (instruction.target) {
        instruction.target->callBoxed(stack);
        values.push_back(stack.size() == 1 ? std::move(stack[0]) : c10::ivalue::Tuple::create(stack));
      } else {
        values.push_back(item_of(stack[0], stack[1].toInt()));
      }
      stack.clear();
    }
    return outputs.get(values).toTensorVector();
  }

 private:
  // Streaming weights empties the caches, and each operand would then wait for memory in turn.
  // Each link of the way to a tensor's data is fetched a few instructions before the next.
  void prefetch(size_t index, const std::vector<IValue>& values) const {
    constexpr size_t STEP = 4;
    const auto at_step = [&](size_t steps) -> const Instruction& {
      return instructions[std::min(index + steps * STEP, instructions.size() - 1)];
    };
    const auto tensor_of = [&](const Operand& operand) {
      const bool is_input = operand.place >= 0 && operand.place < inputs && values[operand.place].isTensor();
      return is_input ? values[operand.place].unsafeToTensorImpl() : nullptr;
    };
    __builtin_prefetch(&at_step(4));
    __builtin_prefetch(at_step(3).last_uses.data());
    for (const Operand& operand : at_step(3).operands) __builtin_prefetch(&operand.constant);
    for (const Operand& operand : at_step(2).operands)
      if (const auto* tensor = reinterpret_cast<const char*>(tensor_of(operand)))
        for (size_t at = 0; at < sizeof(c10::TensorImpl); at += LINE) __builtin_prefetch(tensor + at);
    for (const Operand& operand : at_step(1).operands)
      if (const c10::TensorImpl* tensor = tensor_of(operand))
        __builtin_prefetch(tensor->unsafe_storage().unsafeGetStorageImpl());
  }

  struct Parser {
    at::IntArrayRef code;
    at::ArrayRef<at::Scalar> numbers;
    const std::vector<std::string>& texts;
    std::vector<Int> last_reader;
    size_t at = 2;
    Int index = 0;

    std::pair<Tag, Int> next() {
      at += 2;
      return {Tag(code.at(at - 2)), code.at(at - 1)};
    }

    Instruction instruction() {
      const Int count = next().second - 2;
      const std::string& name = texts.at(next().second);
      const std::string& overload = texts.at(next().second);
      Instruction result;
      if (!name.empty())
        result.target = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
      for (Int i = 0; i < count; ++i) {
        c10::TypePtr type = c10::AnyType::get();
        if (result.target) type = result.target->schema().arguments().at(i).type();
        result.operands.push_back(operand(type));
      }
      return result;
    }

    Operand operand(const c10::TypePtr& declared) {
      const bool is_optional = declared->kind() == c10::TypeKind::OptionalType;
      Operand result = {is_optional ? declared->containedType(0) : declared};
      const auto [tag, value] = next();
      if (tag == NUMBER) result.constant = converted(numbers.at(value), *result.type);
      if (tag == TEXT) result.constant = converted(texts.at(value), *result.type);
      if (tag == REFERENCE) last_reader.at(result.place = value) = index;
      if (tag == LIST) read_list(result, value);
      return result;
    }

    void read_list(Operand& list, Int length) {
      const c10::TypePtr item_type = list.type->containedType(0);
      for (Int i = 0; i < length; ++i) list.items.push_back(operand(item_type));
      if (!std::all_of(list.items.begin(), list.items.end(), std::mem_fn(&Operand::is_constant)))
        return;
      list.constant = length ? list.get({}) : IValue(c10::impl::GenericList(item_type));
      list.items.clear();
    }
  };

  static IValue item_of(const IValue& several, Int index) {
    const auto items = several.isTuple() ? several.toTupleRef().elements().asArrayRef()
                                         : several.toListRef();
    return items.at(index < 0 ? index + items.size() : index);
  }

  const Int inputs;
  std::vector<Instruction> instructions;
  Operand outputs;
};

template <class Content>
void destroy(void* content) { delete static_cast<Content*>(content); }

// An empty tensor, which Python can keep, and the content with it.
template <class Content>
Tensor owner_of(Content* content) {
  c10::DataPtr owner(nullptr, content, destroy<Content>, c10::kCPU);
  return at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), 0, std::move(owner)),
      c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<uint8_t>());
}

template <class Content>
const Content& content_of(const Tensor& owner) {
  const Content* content = owner.storage().data_ptr().cast_context<Content>(destroy<Content>);
  TORCH_CHECK(content, "this tensor is neither from plan nor from hold");
  return *content;
}

Tensor plan(at::IntArrayRef code, at::ArrayRef<at::Scalar> numbers, std::vector<std::string> texts) {
  return owner_of(new Plan(code, numbers, texts));
}

Tensor hold(at::TensorList weights) { return owner_of(new std::vector<Tensor>(weights.vec())); }

std::vector<Tensor> execute(const Tensor& plan, at::ArrayRef<at::Scalar> sizes,
                            at::TensorList tensors, const Tensor& weights) {
  return content_of<Plan>(plan).run(sizes, tensors, content_of<std::vector<Tensor>>(weights));
}

}  // namespace

TORCH_LIBRARY_IMPL(prunus, CompositeImplicitAutograd, library) {
  library.impl("plan", plan);
  library.impl("hold", hold);
  library.impl("execute", execute);
}

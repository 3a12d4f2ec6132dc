// Runs a listing's operators one after another. runtime/executor.py writes the code for it.

#include <ATen/ScalarOps.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

namespace {

using c10::IValue;

enum Tag { NOTHING, REFERENCE, NUMBER, TEXT, LIST };

// A value as the type that an operator's schema asks for, as a call from Python would convert it.
IValue converted(IValue value, c10::TypeKind kind) {
  if (kind == c10::TypeKind::DeviceObjType && value.isString()) return c10::Device(value.toStringRef());
  if (!value.isScalar()) return value;
  if (kind == c10::TypeKind::TensorType) return at::native::wrapped_scalar_tensor(value.toScalar());
  if (kind == c10::TypeKind::FloatType) return value.toScalar().toDouble();
  if (kind == c10::TypeKind::IntType) return value.toScalar().toLong();
  if (kind == c10::TypeKind::BoolType) return value.toScalar().toBool();
  return value;
}

// The values of one run. Weights keep an empty place, as copying one waits for memory twice.
struct Values {
  std::vector<IValue> all;
  Int first_weight;
  at::TensorList weights;

  const Tensor* weight(Int place) const {
    return size_t(place - first_weight) < weights.size() ? &weights[place - first_weight] : nullptr;
  }
};

struct Operand {
  IValue constant;  // for a list with `items`, an empty one of its type
  std::unique_ptr<std::vector<Operand>> items;  // of a list in which something refers to a value
  Int place = -1;                               // of the value that it refers to
  c10::TypeKind kind;
  bool is_last_use = false;

  bool is_constant() const { return place < 0 && !items; }

  // The last use takes the value away, so that an operator can tell what is its own to overwrite.
  IValue get(Values& values) const {
    if (is_constant()) return constant;
    if (const Tensor* weight = values.weight(place)) return *weight;
    if (place >= 0) return converted(is_last_use ? std::move(values.all[place]) : values.all[place], kind);
    c10::impl::GenericList list(constant.toList().elementType());
    list.reserve(items->size());
    for (const Operand& item : *items) list.push_back(item.get(values));
    return list;
  }
};

void mark_last_uses(std::vector<Operand>& operands, std::vector<bool>& is_used_later) {
  for (auto operand = operands.rbegin(); operand != operands.rend(); ++operand) {
    if (operand->items) mark_last_uses(*operand->items, is_used_later);
    if (operand->place < 0) continue;
    operand->is_last_use = !is_used_later.at(operand->place);
    is_used_later[operand->place] = true;
  }
}

struct Instruction {
  std::optional<c10::OperatorHandle> target;  // none picks an item of a tuple or a list
  Shortcut shortcut;
  Int operand_count;
};

class Plan {
 public:
  Plan(at::IntArrayRef code, at::ArrayRef<at::Scalar> numbers, const std::vector<std::string>& texts)
      : inputs(code.at(0)), instructions(code.at(1)) {
    Parser parser = {code, numbers, texts};
    for (Instruction& instruction : instructions) instruction = parser.instruction(operands);
    operands.push_back(parser.operand(c10::ListType::ofTensors()));
    std::vector<bool> is_used_later(inputs + instructions.size());
    mark_last_uses(operands, is_used_later);
  }

  std::vector<Tensor> run(at::ArrayRef<at::Scalar> sizes, at::TensorList tensors, at::TensorList weights) const {
    TORCH_CHECK(Int(sizes.size() + tensors.size() + weights.size()) == inputs, "the plan takes other inputs");
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Values values = {{}, inputs - Int(weights.size()), weights};
    values.all.reserve(inputs + instructions.size());
    values.all.insert(values.all.end(), sizes.begin(), sizes.end());
    values.all.insert(values.all.end(), tensors.begin(), tensors.end());
    values.all.resize(inputs);
    std::vector<IValue> stack;
    size_t next = 0;
    for (const Instruction& instruction : instructions) {
      __builtin_prefetch(&instruction + 8);
      for (const size_t end = next + instruction.operand_count; next < end; ++next) {
        prefetch(next, values);
        stack.push_back(operands[next].get(values));
      }
      values.all.push_back(result_of(instruction, stack));
      stack.clear();
    }
    return operands.back().get(values).toTensorVector();
  }

 private:
  static IValue result_of(const Instruction& instruction, std::vector<IValue>& stack) {
    if (!instruction.target) return item_of(stack[0], stack[1].toInt());
    if (instruction.shortcut && instruction.shortcut(stack)) return std::move(stack[0]);
    instruction.target->callBoxed(stack);
    return stack.size() == 1 ? std::move(stack[0]) : c10::ivalue::Tuple::create(stack);
  }

  // Streaming weights empties the caches, and each operand would then wait for memory in turn.
  // Each link of the way to a tensor's data is fetched some operands before the next.
  void prefetch(size_t index, const Values& values) const {
    constexpr size_t STEP = 16;
    const auto at_step = [&](size_t steps) -> const Operand& {
      return operands[std::min(index + steps * STEP, operands.size() - 1)];
    };
    const auto input_of = [&](const Operand& operand) -> const c10::TensorImpl* {
      if (const Tensor* weight = values.weight(operand.place)) return weight->unsafeGetTensorImpl();
      const bool is_given = operand.place >= 0 && operand.place < inputs && values.all[operand.place].isTensor();
      return is_given ? values.all[operand.place].unsafeToTensorImpl() : nullptr;
    };
    __builtin_prefetch(&at_step(3));
    if (const auto* tensor = reinterpret_cast<const char*>(input_of(at_step(2))))
      for (size_t at = 0; at < sizeof(c10::TensorImpl); at += LINE) __builtin_prefetch(tensor + at);
    if (const c10::TensorImpl* tensor = input_of(at_step(1)))
      __builtin_prefetch(tensor->unsafe_storage().unsafeGetStorageImpl());
  }

  struct Parser {
    at::IntArrayRef code;
    at::ArrayRef<at::Scalar> numbers;
    const std::vector<std::string>& texts;
    size_t at = 2;
    std::map<std::vector<Int>, IValue> int_lists;  // layers share them, so they stay in the cache

    std::pair<Tag, Int> next() {
      at += 2;
      return {Tag(code.at(at - 2)), code.at(at - 1)};
    }

    Instruction instruction(std::vector<Operand>& operands) {
      const Int count = next().second - 2;
      const std::string& name = texts.at(next().second);
      const std::string& overload = texts.at(next().second);
      Instruction result = {std::nullopt, shortcut_for(name, overload), count};
      if (!name.empty())
        result.target = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
      for (Int i = 0; i < count; ++i) {
        c10::TypePtr type = c10::AnyType::get();
        if (result.target) type = result.target->schema().arguments().at(i).type();
        operands.push_back(operand(type));
      }
      return result;
    }

    Operand operand(const c10::TypePtr& declared) {
      const bool is_optional = declared->kind() == c10::TypeKind::OptionalType;
      const c10::TypePtr type = is_optional ? declared->containedType(0) : declared;
      Operand result = {.kind = type->kind()};
      const auto [tag, value] = next();
      if (tag == NUMBER) result.constant = converted(numbers.at(value), result.kind);
      if (tag == TEXT) result.constant = converted(texts.at(value), result.kind);
      if (tag == REFERENCE) result.place = value;
      if (tag == LIST) read_list(result, type->containedType(0), value);
      return result;
    }

    void read_list(Operand& list, const c10::TypePtr& item_type, Int length) {
      list.constant = c10::impl::GenericList(item_type);
      list.items = std::make_unique<std::vector<Operand>>();
      for (Int i = 0; i < length; ++i) list.items->push_back(operand(item_type));
      if (!std::all_of(list.items->begin(), list.items->end(), std::mem_fn(&Operand::is_constant)))
        return;
      Values none = {};
      list.constant = list.get(none);
      list.items.reset();
      if (list.constant.isIntList())
        list.constant = int_lists.try_emplace(list.constant.toIntVector(), list.constant).first->second;
    }
  };

  static IValue item_of(const IValue& several, Int index) {
    const auto items = several.isTuple() ? several.toTupleRef().elements().asArrayRef()
                                         : several.toListRef();
    return items.at(index < 0 ? index + items.size() : index);
  }

  const Int inputs;
  std::vector<Instruction> instructions;
  std::vector<Operand> operands;  // of all instructions in turn, and then the list of outputs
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

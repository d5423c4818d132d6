//===- Registers.cpp - A warp's registers ---------------------------------===//

#include "Machine/Registers.h"

#include "PTX/Fault.h"

#include <cstring>

using namespace sim;

template <typename To, typename From>
static Lanes<To> resize(const Lanes<From> &values) {
  return mapLanes([](From value) { return static_cast<To>(value); }, values);
}

template <typename T>
static Lanes<T> splat(T value) {
  Lanes<T> result;
  result.fill(value);
  return result;
}

template <typename T>
static void store(void *row, const Lanes<T> &values, LaneMask active) {
  if (active == allLanes) {
    std::memcpy(row, &values, sizeof(values));
    return;
  }
  forEachLane(active, [&](unsigned lane) {
    std::memcpy(static_cast<T *>(row) + lane, &values[lane], sizeof(T));
  });
}

Lanes<uint64_t> sim::extend(const Lanes<uint64_t> &values, Type type) {
  uint64_t mask = type.mask();
  uint64_t sign = type.isSigned() ? mask ^ (mask >> 1) : 0;
  return mapLanes([=](uint64_t x) { return ((x & mask) ^ sign) - sign; },
                  values);
}

Lanes<uint32_t> sim::encode(const Lanes<float> &values, Type type) {
  if (type.bits == 32)
    return std::bit_cast<Lanes<uint32_t>>(values);
  if (type.kind == Type::BFloat)
    return mapLanes([](float x) -> uint32_t { return toBF16(x); }, values);
  return mapLanes([](float x) -> uint32_t { return toF16(x); }, values);
}

Lanes<uint64_t> Registers::readWide(Operand operand) const {
  if (operand.kind == Operand::Narrow)
    return resize<uint64_t>(rows[operand.row]);
  if (operand.kind != Operand::Wide)
    return splat(operand.value);
  Lanes<uint64_t> result;
  std::memcpy(&result, &rows[operand.row], sizeof(result));
  return result;
}

Lanes<uint32_t> Registers::read32(Operand operand) const {
  if (operand.kind == Operand::Narrow)
    return rows[operand.row];
  if (operand.kind == Operand::Wide)
    return resize<uint32_t>(readWide(operand));
  return splat(static_cast<uint32_t>(operand.value));
}

Lanes<uint64_t> Registers::read(Operand operand, Type type) const {
  return extend(readWide(operand), type);
}

void Registers::write32(Operand operand, const Lanes<uint32_t> &values) {
  if (operand.kind == Operand::Narrow)
    store(&rows[operand.row], values, active);
  else
    write(operand, resize<uint64_t>(values));
}

void Registers::write(Operand operand, const Lanes<uint64_t> &values) {
  if (operand.kind == Operand::Narrow)
    store(&rows[operand.row], resize<uint32_t>(values), active);
  else if (operand.kind == Operand::Wide)
    store(&rows[operand.row], values, active);
  else if (operand.kind == Operand::Immediate)
    fail("the destination is not a register");
}

template <typename Real>
Lanes<Real> Registers::readReal(Operand operand, Type type,
                                unsigned element) const {
  if (type.bits == 64)
    return resize<Real>(std::bit_cast<Lanes<double>>(readWide(operand)));
  Lanes<uint32_t> bits = read32(operand);
  if (type.bits == 32 && element == 1)
    bits = mapLanes([](uint64_t x) -> uint32_t { return x >> 32; },
                    readWide(operand));
  if (type.bits == 32)
    return resize<Real>(std::bit_cast<Lanes<float>>(bits));
  unsigned shift = 16 * element;
  if (type.kind == Type::BFloat)
    return mapLanes([=](uint32_t x) -> Real { return fromBF16(x >> shift); },
                    bits);
  return mapLanes([=](uint32_t x) -> Real { return fromF16(x >> shift); },
                  bits);
}

template Lanes<float> Registers::readReal(Operand, Type, unsigned) const;
template Lanes<double> Registers::readReal(Operand, Type, unsigned) const;

LaneMask Registers::readPredicate(Operand operand) const {
  Lanes<uint32_t> values = read32(operand);
  LaneMask mask = 0;
  for (unsigned lane = 0; lane < warpSize; ++lane)
    mask |= (values[lane] & 1) << lane;
  return mask;
}

uint64_t Registers::readUniform(Operand operand, Type type) const {
  if (operand.kind == Operand::Immediate)
    return operand.value & type.mask();
  Lanes<uint64_t> values = read(operand, type);
  uint64_t first = values[std::countr_zero(active)];
  forEachLane(active, [&](unsigned lane) {
    if (values[lane] != first)
      fail("the lanes disagree on an operand that must be uniform");
  });
  return first;
}

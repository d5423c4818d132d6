// Runs AMX's instructions on a CPU without them, each when it traps. So the
// code under test has the tile configuration, the registers and the addresses
// that LLVM gave it. Whatever Intel's manual makes a fault ends the process.

#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { TILES = 8, ROWS = 16, WORDS = 16 };
enum Prefix { NONE, PREFIX_66, PREFIX_F3, PREFIX_F2 };

static _Thread_local struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} config;

static _Thread_local union {
  float sums[ROWS][WORDS];
  uint16_t pairs[ROWS][WORDS][2];
} tiles[TILES];

static _Atomic long products;

static void require(int holds, const char *what) {
  if (holds)
    return;
  fprintf(stderr, "AMX fault: expected %s\n", what);
  abort();
}

static void configure(const void *memory) {
  memcpy(&config, memory, sizeof config);
  require(config.palette == 1 && config.start_row == 0,
          "palette 1, from row 0");
  for (size_t i = 0; i < sizeof config.reserved; ++i)
    require(config.reserved[i] == 0, "zeros in the reserved bytes");
  for (int i = 0; i < 16; ++i) {
    require(config.rows[i] <= (i < TILES ? ROWS : 0),
            "at most 16 rows in 8 tiles");
    require(config.row_bytes[i] <= 4 * WORDS, "at most 64 bytes in a row");
    require(!config.rows[i] == !config.row_bytes[i],
            "both of a tile's sizes, or neither");
  }
  memset(tiles, 0, sizeof tiles);
}

static int configured(int tile) {
  require(config.palette == 1 && tile < TILES && config.rows[tile],
          "a configured tile");
  return tile;
}

static float flush(float x) {
  return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x;
}

/// Subnormal bf16 counts as zero, and subnormal f16 does not.
static float widen(uint16_t bits, int is_f16) {
  union {
    uint16_t bits;
    _Float16 value;
  } half = {bits};
  union {
    uint32_t bits;
    float value;
  } single = {(uint32_t)bits << 16};
  return is_f16 ? half.value : flush(single.value);
}

/// The even and the odd products are summed apart.
static void multiply(int sums, int left, int right, int is_f16) {
  require(sums != left && sums != right && left != right,
          "three different tiles");
  require(config.rows[sums] == config.rows[left] &&
              config.row_bytes[sums] == config.row_bytes[right] &&
              config.row_bytes[left] == 4 * config.rows[right],
          "shapes that fit");
  float wide[ROWS][2][WORDS];
  for (int k = 0; k < ROWS; ++k)
    for (int half = 0; half < 2; ++half)
      for (int n = 0; n < WORDS; ++n)
        wide[k][half][n] = widen(tiles[right].pairs[k][n][half], is_f16);
  for (int m = 0; m < config.rows[sums]; ++m) {
    float parts[2][WORDS] = {0}, *row = tiles[sums].sums[m];
    for (int k = 0; k < config.rows[right]; ++k)
      for (int half = 0; half < 2; ++half) {
        float factor = widen(tiles[left].pairs[m][k][half], is_f16);
        for (int n = 0; n < WORDS; ++n)
          parts[half][n] =
              flush(fmaf(factor, wide[k][half][n], parts[half][n]));
      }
    for (int n = 0; n < config.row_bytes[sums] / 4; ++n)
      row[n] = flush(flush(row[n]) + flush(parts[0][n] + parts[1][n]));
  }
  ++products;
}

/// A memory operand, whose scaled index is a tile's stride. Moves `code` past
/// it.
typedef struct {
  char *base;
  long stride;
} Address;

static Address decode_address(const uint8_t **code, int modrm, int vex,
                              const greg_t *registers) {
  static const int places[] = {
      REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
      REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  int mode = modrm >> 6, base = modrm & 7;
  long stride = 0;
  if (base == 4) {
    int sib = *(*code)++, index = (sib >> 3 & 7) | (vex & 0x40 ? 0 : 8);
    stride = index == 4 ? 0 : registers[places[index]] * (1 << (sib >> 6));
    base = sib & 7;
  }
  require(mode != 0 || base != 5, "a base register");
  int32_t displacement = mode == 1 ? (int8_t)**code : 0;
  if (mode == 2)
    memcpy(&displacement, *code, sizeof displacement);
  *code += mode * mode;
  return (Address){(char *)registers[places[base | (vex & 0x20 ? 0 : 8)]] +
                       displacement,
                   stride};
}

static void run_instruction(int signal, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP];
  require(code[0] == 0xc4 && (code[1] & 31) == 2, "a VEX prefix for map 0F38");
  int vex = code[1], third = ~code[2] >> 3 & 15, opcode = code[3],
      modrm = code[4];
  enum Prefix prefix = code[2] & 3;
  int tile = modrm >> 3 & 7, has_address = modrm >> 6 != 3;
  code += 5;
  Address address =
      has_address ? decode_address(&code, modrm, vex, registers) : (Address){0};
  registers[REG_RIP] = (greg_t)code;

  if (opcode == 0x49 && prefix == NONE && has_address) { // ldtilecfg
    configure(address.base + address.stride);
  } else if (opcode == 0x49 && prefix == NONE) { // tilerelease
    memset(&config, 0, sizeof config);
  } else if (opcode == 0x49 && prefix == PREFIX_F2) { // tilezero
    memset(&tiles[configured(tile)], 0, sizeof tiles[0]);
  } else if (opcode == 0x4b && prefix == PREFIX_F2) { // tileloadd
    memset(&tiles[configured(tile)], 0, sizeof tiles[0]);
    for (int row = 0; row < config.rows[tile]; ++row)
      memcpy(tiles[tile].sums[row], address.base + row * address.stride,
             config.row_bytes[tile]);
  } else if (opcode == 0x4b && prefix == PREFIX_F3) { // tilestored
    for (int row = 0; row < config.rows[configured(tile)]; ++row)
      memcpy(address.base + row * address.stride, tiles[tile].sums[row],
             config.row_bytes[tile]);
  } else { // tdpbf16ps or tdpfp16ps
    require(opcode == 0x5c && prefix >= PREFIX_F3,
            "an instruction on tiles of 16-bit floats");
    multiply(configured(tile), configured(modrm & 7), configured(third),
             prefix == PREFIX_F2);
  }
}

/// In place of the runtime's request to Linux.
int grant_tiles(int needs_f16) {
  struct sigaction action = {.sa_sigaction = run_instruction,
                             .sa_flags = SA_SIGINFO};
  return sigaction(SIGILL, &action, NULL) == 0;
}

__attribute__((destructor)) static void report(void) {
  printf("%ld products of tiles\n", (long)products);
}

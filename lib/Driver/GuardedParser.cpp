// LLVM's CrashRecoveryContext would do this for a tool, but not for a library:
// it drops the handlers of a host, such as a JVM, whose own threads may fault.
#include "lib/Driver/GuardedParser.h"

#include "mlir/AsmParser/AsmParser.h"
#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/IR/AsmState.h"
#include "mlir/IR/Diagnostics.h"

#include <csetjmp>
#include <csignal>
#include <mutex>

using namespace mlir;
using namespace attn;

static constexpr int kFaults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};

static std::mutex guardMutex;
static std::atomic<pthread_t> guardedThread;
static sigjmp_buf recovery;
static struct sigaction hostActions[NSIG];

static void onFault(int signal, siginfo_t *info, void *machine) {
  if (pthread_equal(guardedThread, pthread_self()))
    siglongjmp(recovery, 1);
  const struct sigaction &host = hostActions[signal];
  if (host.sa_handler == SIG_DFL || host.sa_handler == SIG_IGN) {
    sigaction(signal, &host, nullptr);
    raise(signal);
  } else if (host.sa_flags & SA_SIGINFO) {
    host.sa_sigaction(signal, info, machine);
  } else {
    host.sa_handler(signal);
  }
}

/// Whether `work` came to its end. The host's handlers are back afterwards, and
/// meanwhile get the faults of other threads.
static bool survives(function_ref<void()> work) {
  std::scoped_lock lock(guardMutex);
  // Deep nesting overflows the thread's own stack.
  static char spareStack[1 << 17];
  stack_t ownStack = {.ss_sp = spareStack, .ss_size = sizeof(spareStack)};
  stack_t hostStack = {};
  sigaltstack(&ownStack, &hostStack);
  struct sigaction own = {};
  own.sa_sigaction = onFault;
  own.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int signal : kFaults)
    sigaction(signal, &own, &hostActions[signal]);

  volatile bool finished = false;
  if (sigsetjmp(recovery, /*savemask=*/1) == 0) {
    guardedThread = pthread_self();
    work();
    finished = true;
  }
  guardedThread = pthread_t();

  for (int signal : kFaults) {
    struct sigaction latest = {};
    sigaction(signal, &hostActions[signal], &latest);
    if (latest.sa_sigaction != onFault)
      sigaction(signal, &latest, nullptr);
  }
  sigaltstack(&hostStack, nullptr);
  return finished;
}

/// The end of the last op or block argument that was parsed.
static Location findProgress(const llvm::SourceMgr &sources,
                             const AsmParserState &definitions,
                             MLIRContext &context) {
  const llvm::MemoryBuffer &file =
      *sources.getMemoryBuffer(sources.getMainFileID());
  const char *last = nullptr;
  for (const AsmParserState::OperationDefinition &op : definitions.getOpDefs())
    last = std::max(last, op.scopeLoc.End.getPointer());
  for (const AsmParserState::BlockDefinition &block :
       definitions.getBlockDefs())
    for (const AsmParserState::SMDefinition &argument : block.arguments)
      last = std::max(last, argument.loc.End.getPointer());
  auto [line, column] =
      last ? sources.getLineAndColumn(SMLoc::getFromPointer(last))
           : std::pair(0U, 0U);
  return FileLineColLoc::get(&context, file.getBufferIdentifier(), line,
                             column);
}

ParseOutcome attn::parseGuarded(const llvm::SourceMgr &sources,
                                MLIRContext &context, Block &block,
                                AsmParserState &definitions) {
  const llvm::MemoryBuffer &file =
      *sources.getMemoryBuffer(sources.getMainFileID());
  bool hasError = false, isParsed = false;
  ScopedDiagnosticHandler watch(&context, [&](Diagnostic &diagnostic) {
    hasError |= diagnostic.getSeverity() == DiagnosticSeverity::Error;
    return failure();
  });
  ParserConfig config(&context);
  if (survives([&] {
        isParsed = succeeded(
            isBytecode(file)
                ? readBytecodeFile(file, &block, config)
                : parseAsmSourceFile(sources, &block, config, &definitions));
      }))
    return isParsed && !hasError ? ParseOutcome::Parsed : ParseOutcome::Refused;
  if (!hasError)
    emitError(findProgress(sources, definitions, context),
              "MLIR cannot read what follows; an attribute is malformed or "
              "nested too deeply");
  return ParseOutcome::Crashed;
}

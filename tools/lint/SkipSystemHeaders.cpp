// A plugin for clang-tidy. Many checks walk the whole translation unit, which
// here is nearly all MLIR's headers and takes 15 s for each file. This limits
// them to the project's own declarations.

#include "clang/AST/ASTConsumer.h"
#include "clang/AST/ASTContext.h"
#include "clang/Basic/SourceManager.h"
#include "clang/Frontend/FrontendPluginRegistry.h"

using namespace clang;

namespace {

class LimitScope : public ASTConsumer {
  bool HandleTopLevelDecl(DeclGroupRef group) override {
    for (Decl *decl : group)
      if (!decl->getASTContext().getSourceManager().isInSystemHeader(
              decl->getLocation()))
        own.push_back(decl);
    return true;
  }
  void HandleTranslationUnit(ASTContext &context) override {
    context.setTraversalScope(own);
  }

  std::vector<Decl *> own;
};

class SkipSystemHeaders : public PluginASTAction {
  std::unique_ptr<ASTConsumer> CreateASTConsumer(CompilerInstance &,
                                                 StringRef) override {
    return std::make_unique<LimitScope>();
  }
  bool ParseArgs(const CompilerInstance &,
                 const std::vector<std::string> &) override {
    return true;
  }
  ActionType getActionType() override { return AddBeforeMainAction; }
};

FrontendPluginRegistry::Add<SkipSystemHeaders> entry("skip-system-headers", "");

} // namespace

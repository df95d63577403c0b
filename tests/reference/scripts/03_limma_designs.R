source("common.R"); lib("limma","edgeR")
Y <- t(as.matrix(rd("counts","counts"))); cl <- rd("limma","clusters")$cluster
# Run with R 4.2.2, limma 3.54.1 and edgeR 3.40.2. Cells labelled -1 are dropped.
# The t tests are of cluster 2 minus cluster 1 as a coefficient, where limma's standard errors are exact under weights.
topic("limma_designs", c("limma","edgeR"), NULL)
set.seed(1); n <- ncol(Y); k <- cl > 0; f <- factor(cl[k])
cells <- data.frame(score=round(rnorm(n,50,3),3), plate=sample(c("a","b","c"),n,TRUE), donor=paste0("d",seq_len(n) %% 3), row.names=colnames(Y))
wr(cells,"cells")
W <- outer(seq_len(nrow(Y)), seq_len(n), function(j,i) ((7*i+13*j) %% 11)/4)[,k]; Y <- Y[,k]; cells <- cells[k,]; L2 <- log2(Y+1)
out <- function(name, fit, trend=FALSE) { tb <- topTable(eBayes(fit,trend=trend), coef=2, number=Inf, sort.by="none")
  wr(tb[c("logFC","t","P.Value")], name, "gene") }
X <- model.matrix(~f); Z <- model.matrix(~f+score+plate, cells)
weighted_voom <- function(design) { v <- voom(Y, design, weights=W); v$weights <- v$weights*W; lmFit(v, design) }
out("trend_covariates", lmFit(L2,Z), TRUE); out("voom_covariates", lmFit(voom(Y,Z),Z))
out("trend_weights", lmFit(L2,X,weights=W), TRUE); out("voom_weights", weighted_voom(X))
out("trend_covariates_weights", lmFit(L2,Z,weights=W), TRUE); out("voom_covariates_weights", weighted_voom(Z))
wr(topTable(eBayes(lmFit(L2,Z),trend=TRUE), coef=2:5, number=Inf, sort.by="none")[c("F","P.Value")], "trend_covariates_F", "gene")

# Pseudobulk: one library for each donor and cluster, donors as blocks.
S <- t(rowsum(t(Y), paste(cells$donor, f))); donor <- factor(substr(colnames(S),1,2)); group <- factor(substring(colnames(S),4))
y <- DGEList(S, group=group); y <- calcNormFactors(y[filterByExpr(y),,keep.lib.sizes=FALSE]); D <- model.matrix(~group+donor)
out("pseudobulk", lmFit(voom(y,D),D))

cases <- NULL
for (shape in c("even","skewed","tied","mostly_zero")) for (span in c(.1,.5,1)) {
  x <- round(switch(shape, even=runif(150), skewed=rexp(150)^4, tied=round(rexp(150)*2), mostly_zero=pmax(rnorm(150)-.7,0)), 5)
  y <- round(sin(3*x)+rt(150,2)*.3, 3); fit <- numeric(150); fit[order(x)] <- lowess(x,y,f=span)$y
  cases <- rbind(cases, data.frame(shape,span,x,y,fit)) }
wr(cases,"lowess",NULL,10)
